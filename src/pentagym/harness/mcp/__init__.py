"""MCP in both directions.

`tools.MCP` gives a server's tools to the tool loop, through `target` and `connection`.
`server.offer` serves our tools to an outside agent, through `http`.
"""
