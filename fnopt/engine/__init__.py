"""How a step runs. `program` says what a row program is, and `backend` hands it to `native` or `xla`. Start there."""
