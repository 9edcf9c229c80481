"""The pages that `inspect --html` and `diff --html` write. `page` puts the parts together."""
