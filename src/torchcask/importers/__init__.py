"""Other formats to the schema, without running what is in them."""
