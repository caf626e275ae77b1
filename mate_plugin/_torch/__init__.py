"""All that leans on torch's private names. `tests/test_structure.py` lists and checks them."""
