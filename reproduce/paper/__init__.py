"""Tables 2 and 4 of Yoo and Owhadi."""
