"""What `benches/all` is made of. Imports point one way: results, ratios, then parts or pages."""
