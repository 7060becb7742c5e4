"""`ScriptModule` to the schema and back, as graphs: never as source text."""
