"""Probes that run the real compilers and build tools: hipRTC, the compiler's Thrust, and CMake."""
