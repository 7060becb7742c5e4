"""Named, checksummed runs of bytes, in each layout. Nothing here knows what they mean."""
