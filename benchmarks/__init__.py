"""The comparison of our models with one another, and with other libraries."""
