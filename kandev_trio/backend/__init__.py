"""The supervisor: sessions, turns, the journal, and the shutdown that ends them."""
