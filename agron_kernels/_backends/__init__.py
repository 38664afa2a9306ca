"""Three implementations of the primitives in protocol.py. The features above them check the user's input."""
