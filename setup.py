from setuptools import setup

PEERS = ["trl>=1.20,<2"]
QUANTISING = ["bitsandbytes>=0.50"]

# Ranges for users; constraints.txt has the versions that are tested.
setup(
    install_requires=[
        "torch>=2.11,<3",
        "deepspeed>=0.20.3,<0.21",
        "transformers>=5.17,<6",
        "accelerate>=1.10",
        "charset-normalizer>=3.4,<4",
        "datasets>=5.2,<6",
        "filelock>=3.16",
        "fsspec>=2024.6",
        "gguf>=0.19",
        "huggingface_hub>=1.31",
        "jinja2>=3.1",
        "lazy-loader>=0.4",
        "matplotlib>=3.9",
        "numpy>=2",
        "openpyxl>=3.1",
        "pandas>=2",
        "peft>=0.22,<1",
        "pillow>=10.4",
        "psutil>=6",
        "pydantic>=2.12,<3",
        "pyyaml>=6",
        "regex>=2024.11",
        "rouge-score>=0.1.2",
        "safetensors>=0.8",
        "scipy>=1.13",
        "tabulate>=0.9",
        "tqdm>=4.66",
        "typing-extensions>=4.12",
        "wandb>=0.32",
    ],
    extras_require={
        "4bit": QUANTISING,
        "benchmark": PEERS,
        "dev": [
            *PEERS,
            *QUANTISING,
            "build",
            "hypothesis",
            "import-linter",
            "mypy",
            "playwright",
            "pytest",
            "pytest-xdist",
            "ruff",
            "setuptools>=77",
            "types-PyYAML",
            "types-tabulate",
            "types-tqdm",
        ],
    },
)
