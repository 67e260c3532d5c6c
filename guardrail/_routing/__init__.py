"""Maps a request's method and path to its route's name and the rules that apply."""
