"""The primitives of `protocol`, three times over. Back ends know no features and check no user input."""
