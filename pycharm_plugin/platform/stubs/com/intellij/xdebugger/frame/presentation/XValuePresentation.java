package com.intellij.xdebugger.frame.presentation;

import com.intellij.openapi.editor.colors.TextAttributesKey;

public abstract class XValuePresentation {
    public abstract void renderValue(XValueTextRenderer renderer);

    public interface XValueTextRenderer {
        void renderComment(String comment);

        void renderError(String error);

        void renderKeywordValue(String value);

        void renderNumericValue(String value);

        void renderSpecialSymbol(String symbol);

        void renderStringValue(String value);

        void renderStringValue(String value, String highlighted, int maxLength);

        void renderValue(String value);

        void renderValue(String value, TextAttributesKey key);
    }
}
