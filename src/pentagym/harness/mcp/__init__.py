"""MCP: a server's tools for our tool loop, and our tools for an outside agent."""
