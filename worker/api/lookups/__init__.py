"""The read API's routes other than lists, mainly for the console. Each module defines its routes' types."""
