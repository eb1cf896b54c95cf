"""The formats in which a prompt is sent and a reply is read."""
