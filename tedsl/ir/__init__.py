"""The one intermediate representation: types, expressions, statements and their printer."""
