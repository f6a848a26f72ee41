"""What a relayed call buys: a model, tokens, a tool, or something that needs approval. No I/O.

terms      the restrictions of every rule that holds, taken together
bodies     JSON that every parser reads in the same way
prompts    an upper bound on the tokens of a prompt
usage      what a reply has reported so far
apis       each provider's requests, and its reports of usage
replies    finds those reports in JSON, server-sent events and AWS's event stream
mcp        the tool that a message to an MCP server calls
approving  which calls wait for the owner, and the text that the owner sees
purchase   one call, read under the terms

Whatever a table here does not list is refused, or is given the largest reserve. So a provider's
new feature cannot get past a rule before the relay knows it.
"""
