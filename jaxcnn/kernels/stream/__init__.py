"""How values enter and leave a kernel, with the elementwise work that is done on the way."""
