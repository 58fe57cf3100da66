from dashboards import rendered

for path, contents in rendered().items():
    path.write_text(contents)
