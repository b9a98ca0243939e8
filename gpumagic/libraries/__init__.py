"""What gpumagic knows about other libraries: their settings, their own remedies, and what they need in a simulation.

None of them is imported here. A file acts only once the user has imported its library.
"""
