"""`ExportedProgram` to the schema and back."""
