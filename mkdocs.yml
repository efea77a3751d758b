site_name: Paceline
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: google
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            docstring_section_style: list
            filters: ["!^_"]
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
validation:
  omitted_files: warn
  anchors: warn
hooks: [tools/front_page.py]
nav:
  - index.md
  - Starting: [examples.md, migration.md, compatibility.md, libraries.md, attributes.md]
  - Training: [training.md, same-result.md, data.md, evaluation.md, callbacks.md, trainer.md]
  - Saving: [checkpoints.md, checkpoint-format.md, tracking.md]
  - Large models: [planning.md, big-models.md, quantization.md, strategies.md, sharding.md, experts.md, pipelines.md, deepspeed.md]
  - Speed: [performance.md, monitoring.md, optimize.md, compilation.md, fp8.md, tools.md]
  - Running: [launching.md, configuration.md, testing-a-machine.md, stuck-jobs.md, tpu.md, sagemaker.md]
  - Inside: [reference.md, architecture.md, hardware.md]
