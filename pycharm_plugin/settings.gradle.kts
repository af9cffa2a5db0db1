rootProject.name = "saferepr"
