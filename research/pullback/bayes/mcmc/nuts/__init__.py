"""The native part of NUTS. It knows a log density only as a C function pointer."""
