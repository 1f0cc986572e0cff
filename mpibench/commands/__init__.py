"""One file per subcommand: its flags, and the calls that carry it out."""
