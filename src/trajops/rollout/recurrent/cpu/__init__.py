"""The CPU kernels of a layer.

They follow Goto and van de Geijn, "Anatomy of high-performance matrix multiplication" (2008), and Appleyard,
Kočiský and Blunsom, "Optimizing performance of recurrent neural networks on GPUs" (2016).
"""
