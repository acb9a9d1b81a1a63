"""Why each program was compiled, and where the host waited for the device."""
