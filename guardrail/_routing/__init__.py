"""From a method and a path to the rules that apply, and the name of the route."""
