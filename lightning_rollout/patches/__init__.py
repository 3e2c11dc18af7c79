"""Every patch of another library, and every use of its private names. Each library has one module."""
