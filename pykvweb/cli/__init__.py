"""The command line. Host only: nothing here is imported in Pyodide."""
