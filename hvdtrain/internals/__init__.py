"""Every call into a library's private parts: one module for each library, with contract tests."""
