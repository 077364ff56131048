"""Row gradients, and the interpreter that finds them in a program."""
