"""Update rules and stages, each written for one array."""
