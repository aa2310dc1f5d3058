"""From trials to their answers. A trial is a head, a `Schedule` and some `Queries`.

Every question has one form: what does this head say of this row, having learned the rows that are
alive at this horizon? `loop` asks them, and `spread` decides where. Rows and horizons count from
the first warm-start row here, unless they are said to be the stream's.
"""
