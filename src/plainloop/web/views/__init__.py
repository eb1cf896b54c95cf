"""What the pages show, worked out from the journal. Nothing here knows of HTTP."""
