"""A parser for each way in which models write tool calls.

Each takes a reply's text and the request's tools. It returns the text outside the calls, and the
calls. A malformed call stays in the text. Parsing takes time in proportion to the text's length.
"""
