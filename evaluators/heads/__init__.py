"""The built-in heads. A head is a frozen dataclass whose fields are its options."""
