"""The directives: rewrites of the loop tree that keep its result, or are refused."""
