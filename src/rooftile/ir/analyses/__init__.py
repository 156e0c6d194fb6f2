"""What can be proved of a program. Nothing here changes one."""
