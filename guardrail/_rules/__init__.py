"""`Rule` and the arguments of `Guard`, which gather the features' settings, and reading them."""
