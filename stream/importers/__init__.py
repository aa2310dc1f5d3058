"""Users' files into a store. Each format has a module, and `formats` tells which a file needs."""
