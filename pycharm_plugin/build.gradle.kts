import org.jetbrains.intellij.platform.gradle.tasks.PrepareSandboxTask

plugins {
    java
    id("org.jetbrains.intellij.platform") version "2.18.1"
}

version = Regex("__version__ = \"(.+)\"").find(file("../saferepr/__init__.py").readText())!!.groupValues[1]

repositories {
    mavenCentral()
    intellijPlatform { defaultRepositories() }
}

dependencies {
    implementation("com.google.code.gson:gson:2.10")
    intellijPlatform {
        pycharm("2026.1")
        bundledPlugin("PythonCore")
    }
}

intellijPlatform {
    buildSearchableOptions = false
    pluginConfiguration {
        ideaVersion { sinceBuild = "253" }
    }
    pluginVerification {
        ides { recommended() }
    }
}

tasks.withType<JavaCompile>().configureEach {
    options.encoding = "UTF-8"
    options.compilerArgs.add("-Xlint:all")
}

val bundleFolder = layout.buildDirectory.dir("bundle").get().asFile

val cleanBundle = tasks.register<Delete>("cleanBundle") { delete(bundleFolder) }

val makeBundle = tasks.register<Exec>("makeBundle") {
    dependsOn(cleanBundle)
    val python = providers.gradleProperty("python").getOrElse("python3")
    commandLine(python, "make_bundle.py", bundleFolder.path)
}

// Beside lib/, as real files: Python imports them, and starts the replay by its path.
tasks.withType<PrepareSandboxTask>().configureEach {
    dependsOn(makeBundle)
    from(bundleFolder) { into("saferepr/python") }
}
