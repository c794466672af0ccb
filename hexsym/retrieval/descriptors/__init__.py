"""Image descriptors, and the ranking model that is fitted to a collection of them."""
