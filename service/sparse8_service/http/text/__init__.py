"""The routes that take text, in the dialects of OpenAI, TEI and Cohere.

bodies      what requests hold, and how they are parsed
exchange    one request: reads it, finds its model, and sends the answer
openai, tei, cohere     each dialect's handlers, from a body to an answer
routes      the table of paths, which the middleware and /docs both read
errors      each dialect's shape of an error
"""
