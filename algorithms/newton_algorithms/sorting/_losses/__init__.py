"""Each loss on lists, as a formula of a method's results."""
