"""How a step runs: row programs, and the backends that execute them."""
