"""Vulkan devices, memory, pipelines and shaders."""
