"""Text for people, shared by the commands and the web pages. Pure, with no I/O."""
