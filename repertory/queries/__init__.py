"""What `Persistence` reads. Every function blocks, and none needs a definition."""
