"""`pentagym view`: run folders as web pages. It writes nothing in them."""
