"""What the viewer's pages show. Start with `routes`."""
