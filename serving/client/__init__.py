"""The Python clients: one interface to a remote server or an in-process model, synchronous or asynchronous."""
